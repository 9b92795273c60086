"""The usual names of a long table's columns.

Each is a tuple of patterns in order of precedence, over names without case, punctuation or a
bracketed unit.
"""

TAG_NAMES = (
    r"tag(name|path)?|(var|value|point|variable|signal|item|sensor|metric|channel|parameter)name",
    r"(data)?point|variable|signal|item|metric|channel|parameter|field|measurename|datasource"
    r"|messstelle|messpunkt|位号|标签|тег",
    r"name|sensor|entityid|key|topic|attribute|path|displayname|browsename|measurement",
    r"(tag|point|node|item|sensor|signal|variable|channel|value)(id|index)",
)
VALUE_NAMES = (
    r"value|val|wert|valeur|valor|valore|waarde|值|数值|значение",
    r".*(value|wert).*",
    r"reading|measurement|state|data|v",
)
# Columns that say nothing of the sample. `vValue` is Wonderware's copy of the value as text.
IGNORED_NAMES = (
    r"(eng(ineering)?)?units?|uom|einheit|desc(ription)?|comment|annotat.*|trendflags|vvalue"
    r"|(min|max)(eu|raw)?|zero|span",
)

"""Parses column names by the tag conventions of control systems and buildings."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from itertools import pairwise


class Role(Enum):
    MEASUREMENT = auto()
    SETPOINT = auto()
    ACTION = auto()
    READBACK = auto()  # An actuator's measured position.
    MODE = auto()
    AUXILIARY = auto()  # A flag, a limit or a tuning parameter.
    UNKNOWN = auto()


class Affinity(IntEnum):
    """How strongly two names suggest one loop."""

    CONFLICT = 0
    NONE = 1
    RELATED = 2
    SAME = 3


_MARKERS = {
    Role.MEASUREMENT: "pv|meas|measured|measurement|actual|ist|istwert|mesure",
    Role.SETPOINT: "[crw]?sp|sv|spt|stpt|setpt|setp|setpoint|set|target|ref|reference|soll"
    "|sollwert|consigne|consigna",
    Role.ACTION: "op|out|output|mv|co|cv|cmd|command|demand|lmn|stellwert|stellgrosse|stellgroesse"
    "|stellgrad|stellsignal|ausgang|sortie",
    Role.READBACK: "pos|position|fb|fbk|feedback|readback|stellung|ruckmeldung|rueckmeldung",
    Role.MODE: "mode|modus|betriebsart|auto|aut|automatic|man|manual|hand",
}
# These also mean an outlet, carbon monoxide, a load or a controlled variable.
_AMBIGUOUS_ACTION_MARKERS = {"out", "output", "co", "cv", "demand", "ausgang", "sortie"}
# One letter after a separator: Johnson Controls' CLG-O, and DIN's x, w and y.
_SUFFIX_ROLES = {"o": Role.ACTION, "y": Role.ACTION, "w": Role.SETPOINT, "x": Role.MEASUREMENT}
_AUXILIARY = re.compile(
    "limit|lim|alarm|alm|hi|lo|hh|ll|min|max|flag|status|sts|ena|enable|enabled|ofl|fault|k[pidc]"
    "|saturation|gain|deadband|quality|error|err|dev|deviation"
)
_DEVICE = re.compile(
    "valve|vlv|pump|heater|damper|dmp|dpr|fan|vfd|input|action|duty|pwm|u|stages?|throttle|ventil"
    "|klappe|pumpe|stufe|vanne|valvula"
)
_QUANTITIES = {
    "temperature": "t|te?mp|temperatur[ea]?",
    "pressure": "press|pres|pressure|druck|pression|presion",
    "level": "level|lvl|fullstand|fuellstand|niveau|nivel",
    "flow": "(air)?flow|durchfluss|debit|caudal",
    "humidity": "humidity|rh|feuchte",
    "concentration": "carbondioxide|conc|concentration",
    "current": "current|amps|strom",
}
_UNIT_QUANTITIES = {
    "temperature": "(deg)?[cf]|k",
    "pressure": "[kmh]?pa|m?bar[ga]?|psi[ga]?|inh2o|inwc",
    "flow": "cfm|gpm|(n?m3|l|kg|t)(h|s|min)",
}
# ISA 5.1: the measured variable's letter, then the instrument's function.
_ISA_LETTERS = re.compile("([ftlpaqsw])d?(i?t|i|e|r|[ir]*ca?|c?v)")
_ISA_QUANTITIES = {"f": "flow", "t": "temperature", "l": "level", "p": "pressure"}
_FILLERS = {"eff", "effective", "active", "value", "val", "control", "controller", "ctrl", "loop"}
_COMPOUND_PARTS = re.compile(
    "(setpoint|stpt|sollwert|soll|istwert|ist(?=temp|druck)|temperatur[ea]?|ventil(?!at)|stellung"
    "|druck|klappe|pumpe)"
)
_BRACKETED = re.compile(r"[(\[]([^()\[\]]*)[)\]]")


@dataclass(frozen=True)
class Tag:
    """What a column's name says about its signal."""

    role: Role
    marker: str = ""  # The word that states the role, such as "sp". Empty if it is only implied.
    stem: str = ""  # The other words, concatenated.
    words: frozenset[str] = frozenset()  # Those that identify the loop, with synonyms merged.
    numbers: tuple[int, ...] = ()
    quantities: frozenset[str] = frozenset()
    instrument: str = ""  # The ISA letters, such as "fic".
    unit: str = ""
    names_actuator: bool = False
    is_ambiguous: bool = False  # The marker means an action only beside a measurement's marker.


def parse_tags(headers: Sequence[str]) -> list[Tag]:
    """Parse a table's column names, and resolve each ambiguous one by the others."""
    tags = [_parse_tag(header) for header in headers]
    return [replace(tag, role=_resolve_role(tag, tags)) for tag in tags]


def compute_affinity(first: Tag, second: Tag) -> Affinity:
    """Compare two names. Their units are compared unless one of them is an action's."""
    numbers = set(first.numbers), set(second.numbers)
    if not (numbers[0] <= numbers[1] or numbers[1] <= numbers[0]):
        return Affinity.CONFLICT
    if first.stem == second.stem and (first.stem or (first.marker and second.marker)):
        return Affinity.SAME
    quantities = [first.quantities, second.quantities]
    if Role.ACTION not in (first.role, second.role):
        quantities = [
            x.quantities or _match_keys(_UNIT_QUANTITIES, x.unit) for x in (first, second)
        ]
    if all(quantities) and quantities[0].isdisjoint(quantities[1]):
        return Affinity.CONFLICT
    is_same_instrument = first.instrument and first.instrument[0] == second.instrument[:1]
    if first.numbers == second.numbers and (
        is_same_instrument or (first.words and first.words == second.words)
    ):
        return Affinity.SAME
    is_related = (
        (first.words & second.words) - _QUANTITIES.keys()
        or first.words <= second.words
        or second.words <= first.words
        or (first.numbers and first.numbers == second.numbers)
    )
    return Affinity.RELATED if is_related else Affinity.NONE


def fold_text(text: str) -> str:
    """Return `text` in lowercase without accents, and with a space at each camelCase boundary."""
    letters = "".join(
        x for x in unicodedata.normalize("NFKD", text) if not unicodedata.combining(x)
    )
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", letters).casefold()


def split_unit(header: str) -> tuple[str, str]:
    """Return the name without its bracketed unit, and that unit. An index or a marker stays."""
    for match in reversed([*_BRACKETED.finditer(header)]):
        text = match[1].strip()
        if not text.isdigit() and (text == "mV" or not _find_marker_role(text.casefold())):
            return header[: match.start()] + header[match.end() :], text
    return header, ""


def _parse_tag(header: str) -> Tag:
    name, unit = split_unit(header)
    name = re.sub(r"(/\w+)\.(F_)?CV$", r"\1", name)  # DeltaV's field for the current value.
    text = re.sub(r"set[\W_]*point", "setpoint", fold_text(name)).replace("co2", " carbondioxide ")
    words = re.findall(r"[^\W\d_]+|\d{1,18}", _COMPOUND_PARTS.sub(r" \1 ", text))
    role, index = _find_marker(words)
    if role is None and re.search(r"\w[._-][oywx]\s*$", text):
        role, index = _SUFFIX_ROLES[words[-1]], len(words) - 1
    marker = "" if index is None else words[index]
    others = [x for i, x in enumerate(words) if i != index and x not in _FILLERS]
    instrument = next((x for x, y in pairwise(others) if _is_instrument(x, y)), "")
    canonical = {
        _ISA_QUANTITIES.get(x[0], x[0]) if x == instrument else _find_quantity(x) or x
        for x in others
        if not x.isdigit() and not _DEVICE.fullmatch(x)
    }
    is_ambiguous = (
        marker in _AMBIGUOUS_ACTION_MARKERS
        and not re.search(rf"[.:/]{marker}\s*$", text)
        and not instrument
        and (marker in ("co", "cv", "demand") or any(map(_find_quantity, others)))
    )
    if _is_auxiliary(name, words, index):
        role = Role.AUXILIARY
    return Tag(
        role or _infer_implied_role(others, instrument),
        marker,
        "".join(others),
        frozenset(canonical),
        tuple(int(x) for x in others if x.isdigit()),
        frozenset(canonical & _QUANTITIES.keys()),
        instrument,
        "%" if "%" in unit else re.sub(r"\W", "", fold_text(unit)),
        instrument.endswith("v") or any(map(_DEVICE.fullmatch, others)),
        is_ambiguous,
    )


def _find_marker(words: list[str]) -> tuple[Role | None, int | None]:
    """Return the role that the last marker states, and its index. A setpoint's may be anywhere."""
    markers = [(role, i) for i, x in enumerate(words) if (role := _find_marker_role(x))]
    if markers and words[markers[-1][1]] in {*_AMBIGUOUS_ACTION_MARKERS, "actual"}:
        # As in "Setpoint Temp Out". SV_12.OUT is a solenoid valve's output.
        spelled_out = [x for x in markers if x[0] == Role.SETPOINT and words[x[1]] != "sv"]
        markers = spelled_out or markers
    return markers[-1] if markers else (None, None)


def _find_marker_role(word: str) -> Role | None:
    return next((role for role, x in _MARKERS.items() if re.fullmatch(x, word)), None)


def _find_quantity(word: str) -> str | None:
    return min(_match_keys(_QUANTITIES, word), default=None)


def _match_keys(patterns: dict[str, str], text: str) -> frozenset[str]:
    return frozenset(key for key, pattern in patterns.items() if re.fullmatch(pattern, text))


def _is_instrument(word: str, next_word: str) -> bool:
    return bool(_ISA_LETTERS.fullmatch(word)) and next_word.isdigit()


def _is_auxiliary(name: str, words: list[str], marker_index: int | None) -> bool:
    """Return whether the name is a Boolean's, as bSpLimit is, or ends in a word such as "limit"."""
    indices = [i for i, x in enumerate(words) if not x.isdigit()]
    return bool(
        re.match("b[A-Z][a-z]", name)
        or (indices and indices[-1] != marker_index and _AUXILIARY.fullmatch(words[indices[-1]]))
    )


def _infer_implied_role(words: list[str], instrument: str) -> Role:
    """Return the role of a name with no marker: from its ISA letters, or its last telling word."""
    if instrument:
        return Role.ACTION if instrument.endswith("v") else Role.MEASUREMENT
    for word in reversed(words):
        if _find_quantity(word):
            return Role.MEASUREMENT
        if _DEVICE.fullmatch(word):
            return Role.ACTION
    return Role.UNKNOWN


def _resolve_role(tag: Tag, tags: list[Tag]) -> Role:
    siblings = [x for x in tags if x.stem == tag.stem and x is not tag]
    markers = {x.marker for x in siblings}
    has_measurement = any(x.role == Role.MEASUREMENT for x in siblings)
    if tag.role == Role.ACTION and not has_measurement:
        # MV is also the measured value, and CV the controlled variable.
        other_actions = {"mv": {"op", "out", "output"}, "cv": {"mv"}}.get(tag.marker, set())
        if markers & other_actions:
            return Role.MEASUREMENT
    if tag.is_ambiguous and not markers & {"pv", "mv", "ist", "istwert", "meas"}:
        return Role.UNKNOWN
    if tag.role == Role.SETPOINT and tag.marker == "sp":  # Also a duct's static pressure.
        has_setpoint = any(x.role == Role.SETPOINT and x.stem == f"{tag.stem}sp" for x in tags)
        return Role.MEASUREMENT if has_setpoint else tag.role
    if tag.marker == "pv" and tag.stem.isdigit():  # PV_88 beside PT_88 is a pressure valve.
        has_sensor = any(
            x.instrument in ("pt", "pi", "pit") and x.numbers == tag.numbers for x in tags
        )
        return Role.ACTION if has_sensor else tag.role
    if tag.role == Role.READBACK and not any(x.role == Role.ACTION for x in siblings):
        # Without a command, an actuator's position is the action. A servo's is a measurement.
        return Role.ACTION if tag.names_actuator else Role.UNKNOWN
    return tag.role

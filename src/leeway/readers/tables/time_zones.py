"""UTC offsets of the zone abbreviations that logs carry. dateutil knows none of them."""

from collections.abc import Collection

from leeway.errors import InputError

# Hours east of UTC, from the IANA database, with the German and French names of its zones.
# CST, PST and AST are the North American zones, and BST the British one.
_NAMES_BY_OFFSET = {
    -10: "HST",
    -9: "AKST HDT",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "CST MDT",
    -5: "EST CDT",
    -4: "AST EDT CLT",
    -3.5: "NST",
    -3: "ADT BRT ART CLST",
    -2.5: "NDT",
    -2: "BRST",
    0: "UTC GMT Z WET WEZ",
    1: "CET MET MEZ HNEC BST WEST WESZ WAT",
    2: "CEST CEDT MEST MESZ HAEC EET OEZ SAST CAT",
    3: "EEST OESZ MSK EAT TRT IDT",
    4: "MSD",
    5: "PKT",
    5.5: "IST",
    7: "WIB ICT",
    8: "AWST HKT SGT",
    9: "JST KST",
    9.5: "ACST",
    10: "AEST",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_OFFSET_HOURS = {name: hours for hours, names in _NAMES_BY_OFFSET.items() for name in names.split()}
_IST_HOURS_BESIDE = {"GMT": 1, "IDT": 2}  # Ireland's summer, and Israel's winter. Else India.


def get_zone_offsets(names: Collection[str]) -> dict[str, float]:
    """Return the offset in seconds of each of a table's zone abbreviations.

    An unknown one is left out if it is alone, since a constant offset changes no interval.
    """
    unknown = sorted(set(names) - _OFFSET_HOURS.keys())
    if unknown and len(names) > 1:
        raise InputError(
            f"its times are in several zones ({', '.join(sorted(names))}), and the UTC offset of "
            f"{unknown[0]} is unknown. Export the times in UTC, or with offsets such as +02:00."
        )
    ist_hours = [hours for other, hours in _IST_HOURS_BESIDE.items() if other in names]
    hours = _OFFSET_HOURS | ({"IST": ist_hours[0]} if ist_hours else {})
    return {name: 3600 * hours[name] for name in names if name in hours}

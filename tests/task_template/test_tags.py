import pytest

from leeway.task_template.tags import Affinity, Role, compute_affinity, parse_tags

LOOP_ROLES = [Role.MEASUREMENT, Role.SETPOINT, Role.ACTION]


@pytest.mark.parametrize(
    "headers",
    [
        ("TIC101.PV", "TIC101.SP", "TIC101.OP"),
        ("31TIC204.PV", "31TIC204.SV", "31TIC204.MV"),
        ("PT_88", "PIC_88.SPT", "PV_88.OUT"),
        ("LT-286B", "LIC-286.SP", "LV-286"),
        ("FIC-7/PID1/PV.CV", "FIC-7/PID1/SP.CV", "FIC-7/PID1/OUT.CV"),
        ("TC12.MV", "TC12.WSP", "TC12.OUT"),
        ("Oven_CV", "Oven_SP", "Oven_MV"),
        ("Loop[2].PV", "Loop[2].SP", "Loop[2].CV"),
        ("Flow (PV)", "Flow (SP)", "Flow (OP)"),
        ("Flow_PV", "Flow_SP", "Flow_Out"),
        ("PV1", "SP1", "CO1"),
        ("PV", "SP", "OP"),
        ("R1.X", "R1.W", "R1.Y"),
        ("Vorlauf Istwert", "Vorlauf Sollwert", "Vorlauf Stellgröße"),
        ("KesselIst", "KesselSoll", "KesselStellwert"),
    ],
)
def test_tag_convention_gives_roles_and_one_loop(headers):
    measurement, setpoint, action = tags = parse_tags(headers)
    assert [tag.role for tag in tags] == LOOP_ROLES
    assert compute_affinity(measurement, setpoint) == Affinity.SAME
    assert compute_affinity(measurement, action) == Affinity.SAME


@pytest.mark.parametrize(
    "headers",
    [
        ("Discharge T (°C)", "Eff Discharge Sp (°C)", "Htg Vlv Cmd (%)"),
        ("S-7_DA-T", "S-7_DAT-SP", "S-7_CLG-O"),
        ("Raumtemperatur", "Raumsolltemperatur", "Ventilstellung"),
        ("Duct SP", "Duct SP Setpoint", "Supply Fan Speed"),
        ("Pump Pressure", "Target", "Pump"),
        ("Zone CO2", "Zone CO2 Stpt", "Damper Position"),
    ],
)
def test_descriptive_names_give_roles_and_relate_setpoint(headers):
    measurement, setpoint, _ = tags = parse_tags(headers)
    assert [tag.role for tag in tags] == LOOP_ROLES
    assert compute_affinity(measurement, setpoint) >= Affinity.RELATED


@pytest.mark.parametrize(
    ("header", "role"),
    [
        ("bSpLimit", Role.AUXILIARY),
        ("TIC1.SP_HI", Role.AUXILIARY),
        ("TIC1.MODE", Role.MODE),
        ("Temp Out", Role.UNKNOWN),
        ("Output Pressure", Role.UNKNOWN),
        ("Setpoint Temp Out", Role.SETPOINT),
        ("Sensor (mV)", Role.UNKNOWN),
    ],
)
def test_marker_outside_its_convention_is_not_loop_role(header, role):
    assert parse_tags([header])[0].role == role


@pytest.mark.parametrize(
    "headers",
    [("TIC101.PV", "TIC102.SP"), ("FT_306", "PIC_306.SPT"), ("Hall (°C)", "Hall Fan Sp (Pa)")],
)
def test_different_numbers_or_quantities_conflict(headers):
    assert compute_affinity(*parse_tags(headers)) == Affinity.CONFLICT

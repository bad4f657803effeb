from tests.planted_faults import FAULTS
from tests.support.running import ROOT


def test_each_fault_still_has_one_place_in_the_code():
    faults = {name: fault for kind in FAULTS.values() for name, fault in kind.items()}
    places = {name: (ROOT / f["file"]).read_text().count(f["right"]) for name, f in faults.items()}
    assert places == dict.fromkeys(faults, 1)

import shlex

from tests.planted_faults import FAULTS
from tests.support.running import ROOT
from tests.trainer.parity.cases import CASES


def test_each_fault_still_has_one_place_in_the_code():
    faults = {name: fault for kind in FAULTS.values() for name, fault in kind.items()}
    places = {name: (ROOT / f["file"]).read_text().count(f["right"]) for name, f in faults.items()}
    assert places == dict.fromkeys(faults, 1)


def test_each_fault_names_a_test_that_exists():
    for command in {fault["test"] for kind in FAULTS.values() for fault in kind.values()}:
        file, *flags = shlex.split(command)
        words = flags[flags.index("-k") + 1] if "-k" in flags else ""
        # The names of parity's cases are made from its table.
        names = [f"cpu-{case.name}" for case in CASES] if "parity" in file else []
        assert words in " ".join([(ROOT / file).read_text(), *names]), command

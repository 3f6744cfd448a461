import subprocess
import sys

from treadle.adapters import adapted


def test_a_value_with_no_adapter_is_left_as_it_is():
    class Mine:
        pass

    for value in (len, "openai:gpt", Mine()):
        assert adapted(value, "model") is value


def test_an_adapter_is_imported_when_a_subclass_of_its_package_is_first_met(tmp_path):
    (tmp_path / "acme.py").write_text("class Model: pass")
    (tmp_path / "acme_adapter.py").write_text(
        "from treadle.adapters import register_adapter\nregister_adapter('acme', lambda value, kind: kind)"
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1")
    (info / "entry_points.txt").write_text("[treadle.adapters]\nacme = acme_adapter")
    program = """
import sys, acme
from treadle.adapters import adapted
class Mine(acme.Model): pass
adapted(print, "node")
assert "acme_adapter" not in sys.modules
assert adapted(Mine(), "model") == "model"
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)

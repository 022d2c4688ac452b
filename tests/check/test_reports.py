import io
import json
import pickle
import zipfile
from html.parser import HTMLParser

import numpy as np
import pytest

import dualnet as dn
from check.doubles import chain, gain_network, normal

SIDES = ("reference", "double")
HOSTILE = '</title><script>alert("x")</script>\x1b[31m\n&amp;\ud800'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def failed(double):
    double.faults["conv3"] = lambda y: y * 1.01
    return dn.crosscheck(*chain(), SIDES)


def test_text_marks_the_bad_step_and_clears_the_other_side(failed):
    (marked,) = [line for line in str(failed).splitlines() if line.startswith(">")]
    assert marked.endswith("conv3, relu3")
    assert "double is wrong at 'conv3', 'relu3'" in str(failed)
    assert "Every step of reference is right." in str(failed)


def test_a_long_table_is_cut_down_unless_asked(double):
    double.faults["conv5"] = lambda y: y * 1.01
    report = dn.crosscheck(*chain([1] * 10), SIDES)
    assert ("conv5" in str(report), "conv10" in str(report)) == (True, False)
    assert "conv10" in report.text(every_step=True)


def test_json_is_strict_and_versioned(tmp_path):
    dn.crosscheck(*chain((10, 10, 1000, 1)), SIDES, ("f32", "f16")).save(tmp_path / "report.json")
    content = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    first = content["steps"][content["first"]]
    assert (content["version"], content["ok"], first["fault"], first["error"]) == (1, False, "overflow", "inf")


def test_the_page_plots_every_step_marks_the_first_bad_one_and_needs_no_other_file(failed):
    page = Page(failed.to_html())
    dots = [attributes for tag, attributes in page.elements if tag == "circle"]
    (bad,) = [dot for dot in dots if "fault" in dot["class"]]
    assert len(dots) == len(failed.steps)
    assert float(bad["cy"]) == min(float(dot["cy"]) for dot in dots)
    assert "first bad step: conv3, relu3" in page.text
    links = [x for _, attributes in page.elements for key, x in attributes.items() if key in ("href", "src")]
    assert {link[1:] for link in links} == {attributes["id"] for _, attributes in page.elements if "id" in attributes}


def test_names_stay_text(double, tmp_path):
    t = dn.Topology()
    t.activation(t.input("x", (1, 1, 4, 4)), "exp", id=HOSTILE)
    double.faults[HOSTILE] = lambda y: y + 1
    report = dn.crosscheck(t, {"x": normal(1, 1, 4, 4)}, SIDES)
    for name in ("report.txt", "report.json", "report.html"):
        report.save(tmp_path / name)
    assert all(line.isprintable() for line in (tmp_path / "report.txt").read_text().split("\n"))
    assert json.loads((tmp_path / "report.json").read_text())["steps"][0]["nodes"] == [HOSTILE]
    page = Page((tmp_path / "report.html").read_text())
    assert "script" not in dict(page.elements)
    assert '<script>alert("x")</script>\\x1b[31m\\n&amp;' in page.text


def test_saving_says_what_is_wrong(failed, double, tmp_path):
    with pytest.raises(dn.DualnetError, match=r"must end in \.html"):
        failed.save(tmp_path / "report.pdf")
    with pytest.raises(dn.DualnetError, match="cannot write"):
        failed.save(tmp_path / "absent" / "report.html")
    double.faults.clear()
    with pytest.raises(dn.DualnetError, match="nothing to reproduce"):
        dn.crosscheck(*chain(), SIDES).save_reproducer(tmp_path / "step.npz")


@pytest.fixture
def reproducer(failed, tmp_path):
    pickle.loads(pickle.dumps(failed)).save_reproducer(tmp_path / "step.npz")
    return tmp_path / "step.npz"


def test_a_reproducer_fails_until_the_kernel_is_mended(reproducer, double):
    report = dn.crosscheck(reproducer)
    assert (report.first.backend, report.first.nodes) == ("double", ("conv3", "relu3"))
    assert "is the same as the saved one" in str(report)
    assert dn.crosscheck(reproducer, backends=("reference", "reference")).ok
    double.faults.clear()
    assert dn.crosscheck(reproducer).ok


def test_a_reproducer_holds_one_step_as_plain_arrays(reproducer):
    with np.load(reproducer, allow_pickle=False) as archive:
        shapes = [archive[name].shape for name in archive if name != "step.json"]
    assert [np.prod(shape) for shape in shapes] == [8 * 12 * 12, 8 * 8 * 3 * 3, 8, 8 * 12 * 12]


def test_a_custom_op_is_saved_by_name_and_not_by_code(tmp_path):
    op = dn.CustomOp("gain", lambda x, by: x * by, opencl="out[i] = in0[i] * 3.0f;", attributes={"by": 2.0})
    dn.crosscheck(*gain_network(op), ("reference", "opencl")).save_reproducer(tmp_path / "step.npz")
    with pytest.raises(dn.DualnetError, match="pass it in custom_ops"):
        dn.crosscheck(tmp_path / "step.npz")
    assert "1.5 times" in dn.crosscheck(tmp_path / "step.npz", custom_ops=[op]).first.reason


def edited(path, edit=lambda description: None, **members):
    file = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(file, "w") as new:
        description = json.loads(old.read("step.json"))
        edit(description)
        new.writestr("step.json", json.dumps(description))
        for name in old.namelist()[1:]:
            new.writestr(name, members.get(name.removesuffix(".npy")) or old.read(name))
    return file.getvalue()


def instruction(index, field, value):
    return lambda description: description["op"]["epilogue"]["expr"]["instructions"][index].__setitem__(field, value)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda d: d.update(version=2), "has version 2, and this dualnet reads version 1"),
        (lambda d: d.update(backend="tpu"), "unknown backend"),
        (lambda d: d.update(nodes=[1]), "not text"),
        (lambda d: d["op"].update(op="Builder"), "not a sound"),
        (lambda d: d["op"]["core"].update(groups="1); exit("), "is not a int"),
        (lambda d: d["op"]["core"]["window"].update(stride=[2, 2]), "but its output is"),
        (instruction(-1, 0, "system"), "no scalar op 'system'"),
        (instruction(-1, 2, [0]), "cannot take 1 operands"),
        (instruction(-1, 2, [-1, 0]), "not a sound"),
        (instruction(0, 3, 9), "not a sound"),
        (instruction(-2, 3, "0.0f"), "is not a float"),
    ],
)
def test_an_edited_reproducer_is_refused(reproducer, edit, words):
    with pytest.raises(dn.DualnetError, match=words):
        dn.crosscheck(edited(reproducer, edit))


def test_arrays_that_are_pickled_or_claim_to_be_huge_are_refused(reproducer):
    pickled, huge = io.BytesIO(), io.BytesIO()
    np.save(pickled, np.array([{}]), allow_pickle=True)
    np.lib.format.write_array_header_1_0(huge, {"descr": "<f4", "fortran_order": False, "shape": (1 << 50,)})
    with pytest.raises(dn.DualnetError, match="not a plain array"):
        dn.crosscheck(edited(reproducer, input0=pickled.getvalue()))
    with pytest.raises(dn.DualnetError, match="above the limit"):
        dn.crosscheck(edited(reproducer, input0=huge.getvalue()))


def test_a_truncated_reproducer_is_refused(reproducer):
    content = reproducer.read_bytes()
    for length in range(4, len(content) - 1, 499):
        with pytest.raises(dn.DualnetError, match="not a sound dualnet reproducer"):
            dn.crosscheck(content[:length])

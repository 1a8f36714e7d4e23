import pytest

import tracekit
from tests.builders import FIXTURES, FORWARD, MIB, Snapshot, Trace, by_size, first_device, notes, stack
from tracekit import Rule


@pytest.fixture
def snapshot():
    snapshot = Snapshot()
    snapshot.alloc(2 * MIB, stack("/job/my_cache.py:update") + FORWARD)
    snapshot.alloc(512, FORWARD)
    return snapshot


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conditions", "sizes"),
    [
        ({"file": "*cache.py"}, [2 * MIB]),
        ({"file": "cache.py"}, []),
        ({"file": "job/my_cache.py", "function": "up*"}, [2 * MIB]),
        ({"file": "my_cache.py", "function": "forward"}, []),
        ({"phase": "forward", "max_size": 512}, [512]),
        ({"min_size": "1.5MiB"}, [2 * MIB]),
    ],
)
def test_conditions(tmp_path, snapshot, conditions, sizes):
    analysis = snapshot.analyze(tmp_path, rules=Rule("mine", "kv_cache", **conditions))
    assert analysis.allocations.filter(category="kv_cache", rule="custom.mine")["size"].to_list() == sizes
    assert ("custom.mine matched no allocation" in notes(analysis)) == (not sizes)


def test_an_annotation_can_be_matched(tmp_path):
    trace = Trace()
    with trace.span("## ema ##", "user_annotation"):
        trace.alloc(512)
    analysis = tracekit.analyze(trace.save(tmp_path), rules=[Rule("ema", "user", operator="## ema*")])
    assert by_size(analysis) == {512: "user"}


def test_toml_rules_apply_in_order_and_reach_the_report(tmp_path, snapshot, cli):
    rules = tmp_path / "rules.toml"
    rules.write_text(
        '[[rule]]\nname="a"\ncategory="kv_cache"\nfunction="update"\n[[rule]]\nname="b"\ncategory="user"\nmin_size=1'
    )
    assert first_device(snapshot.analyze(tmp_path, rules=rules))["peak"]["by_category"] == {
        "kv_cache": 2 * MIB,
        "user": 512,
    }
    assert "KV cache" in cli("analyze", snapshot.save(tmp_path), "--rules", rules).stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[rule]\n", "not valid TOML"),
        ('name = "a"', "tables and nothing else"),
        ('[[rule]]\nname="a"\ncategory="user"\nfiel="x"', "unknown key 'fiel'"),
        ('[[rule]]\nname="a"\ncategory="user"', "at least one of"),
        ('[[rule]]\nname="a"\nfile="x"', "category must be text"),
        ('[[rule]]\nname="a"\ncategory="activations"\nfile="x"', "misspelling of 'activation'"),
        ('[[rule]]\nname="a"\ncategory="user"\nphase="fwd"', "not one of"),
        ('[[rule]]\nname="a"\ncategory="user"\nmin_size="big"', "not a size"),
    ],
)
def test_a_wrong_rules_file_is_refused(tmp_path, snapshot, text, cause):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(tracekit.TracekitError, match=f"rules.toml: .*{cause}"):
        snapshot.analyze(tmp_path, rules=tmp_path / "rules.toml")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["oom-activations-capped", "oom-buckets"])
def test_a_rule_that_changes_no_category_changes_nothing_but_the_rules_name(case):
    plain = tracekit.analyze(FIXTURES / case)
    ruled = tracekit.analyze(
        FIXTURES / case, rules=Rule("weights", "parameter", function="__init__", file="torch/nn/modules/linear.py")
    )
    renamed = ruled.allocations["rule"] == "custom.weights"
    assert plain.to_dict()["devices"][0]["oom"]["fixes"]
    assert renamed.any()
    assert ruled.allocations.drop("rule").equals(plain.allocations.drop("rule"))
    assert ruled.to_dict() == plain.to_dict()

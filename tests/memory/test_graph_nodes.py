"""The categories of a graph profile's memory, and its report."""

import json

from hypothesis import given
from hypothesis import strategies as st

import tracekit
from tests.builders import FIXTURES, MIB, findings, first_device
from tests.files import analyze, write
from tracekit.evidence.graph_profile import Graph, Node
from tracekit.memory.graph_nodes import with_categories


def deepcompile(*nodes, opening=1000):
    """Each node is its name, what it keeps, and its scratch."""
    lines, level = ["node,memory,delta,max_mem"], opening
    for name, kept, scratch in nodes:
        lines.append(f"{name},{level + kept},{kept},{level + max(kept, 0) + scratch}")
        level += kept
    return "\n".join(lines)


def own(*nodes, **named):
    """Each node is its name, its milliseconds and what it keeps."""
    rows, level = [], sum(named.values())
    for name, length, kept in nodes:
        sizes = dict.fromkeys(("change_bytes", "peak_bytes", "output_bytes"), kept)
        rows.append({"name": name, "target": "Linear", "device_ms": length, "wall_ms": length, "level_bytes": level})
        rows[-1] |= sizes | {"level_by_category": named}
        level += kept
    return json.dumps(
        {"format": "tracekit-graph", "version": 1, "device": "cuda:0", "outside_torch_bytes": 0, "nodes": rows}
    )


def peak_of(analysis):
    return first_device(analysis)["peak"]["by_category"]


def test_deepcompiles_gathered_weights_count_until_their_release(tmp_path):
    csv = deepcompile(
        ("allgather_ds_param_primals_1_0", 300, 0),
        ("mm", 50, 0),
        ("release_ds_param_primals_1_mm_0", -300, 0),
        ("allgather_ds_param_primals_2_1", 400, 0),
        ("mm_1", 60, 7),
    )
    expected = {"before_capture": 1000, "parameter_gathered": 400, "activation": 110, "temporary": 7}
    assert peak_of(analyze(tmp_path, csv)) == expected


def test_what_an_argument_is_charged_with_is_older_than_the_graph(tmp_path):
    csv = deepcompile(("primals_1", 500, 0), ("tangents_1", 0, 0), ("mm", 50, 0), ("reduce_ds_param_primals_1", 20, 0))
    assert peak_of(analyze(tmp_path, csv)) == {"before_capture": 1500, "activation_gradient": 50, "comm_buffer": 20}


def test_a_stored_profile_from_the_host_has_its_weights_inferred():
    analysis = tracekit.analyze(FIXTURES / "released/graph-profile-1.json")
    # Its model is Linear(64, 256), GELU and Linear(256, 64), and its batch has 32 rows.
    assert peak_of(analysis) == {"parameter": 4 * (2 * 64 * 256 + 256 + 64), "activation": 2 * 4 * 32 * 256}
    assert "inferred" in str(analysis)


def test_a_category_from_a_later_release_is_unknown(tmp_path):
    analysis = analyze(tmp_path, own(("fc", 1, 30), parameter=100, **{"<novel>": 5}))
    assert peak_of(analysis) == {"parameter": 100, "activation": 30, "unknown": 5}


def test_a_secret_in_a_nodes_target_is_masked(tmp_path):
    profile = own(("fc", 1, 30), parameter=100).replace("Linear", "load password=opensesame")
    report = str(analyze(tmp_path, profile))
    assert "load password=" in report
    assert "opensesame" not in report


def test_the_report_lists_the_slowest_and_the_largest_nodes(tmp_path):
    screen = str(analyze(tmp_path, own(("small_slow", 9, MIB), ("large_quick", 1, 5 * MIB), parameter=2 * MIB)))
    assert screen.startswith("Peak of 8.0 MiB at node large_quick, 75% of it activations")
    slowest, largest = (screen.partition(title)[2] for title in ("Slowest nodes", "Largest nodes"))
    assert slowest.split()[:4] == ["small_slow", "9.00", "ms", "90.0%"]
    assert largest.split()[2:5] == ["large_quick", "5.0", "MiB"]


def test_a_diff_of_two_graphs_names_the_growth(tmp_path):
    paths = [write(tmp_path, own(("fc", 1, size * MIB), parameter=MIB), f"{size}.json") for size in (100, 300)]
    assert "Activations grew 3.0x" in findings(tracekit.diff(*paths))["activation-growth"]["title"]


_SIZES = st.integers(0, 99)
_NAMES = st.sampled_from(["mm", "primals_1", "allgather_ds_param_a", "release_ds_param_a", "offload_opt"])


@given(
    st.lists(st.tuples(_NAMES, st.integers(-99, 99), _SIZES, _SIZES), min_size=1), st.sampled_from(["cpu", "cuda:0"])
)
def test_the_categories_sum_to_each_nodes_peak_whatever_the_figures(rows, device):
    nodes = tuple(Node(name, None, change, rise, peak) for name, change, rise, peak in rows)
    for node in with_categories(Graph(FIXTURES, nodes, device)):
        assert sum(node.at_peak.values()) == node.peak
        assert all(size > 0 for size in node.at_peak.values())

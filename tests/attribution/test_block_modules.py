"""Modules for the allocations that a trace did not see."""

import polars as pl

import tracekit
from tests.builders import FIXTURES, Snapshot, forward_at
from tracekit.attribution.block_modules import find_block_modules
from tracekit.attribution.tables import Attribution


def tables_of(analysis):
    return next(analysis._run.all_tables())


def test_a_traced_step_that_is_hidden_gets_its_modules_back():
    tables = tables_of(tracekit.analyze(FIXTURES / "plain-gpt2"))
    context, table = Attribution(tables).context(), tables.memory.table
    hidden = context.join(table.filter(micro_step=1), on="born", how="semi")
    found = find_block_modules(tables.memory, context.join(hidden, on="born", how="anti")).table
    compared = hidden.drop_nulls("module").join(table.select("born", "size"), on="born")
    compared = compared.join(found.select("born", "is_inferred", inferred="module"), on="born", how="left")
    assert compared["is_inferred"].drop_nulls().all()
    assert compared.filter(pl.col("module") != pl.col("inferred")).is_empty()
    assert compared.drop_nulls("inferred")["size"].sum() > 0.95 * compared["size"].sum()


def test_a_pass_that_calls_a_line_less_often_gets_no_module_unless_it_is_cut_short(tmp_path):
    snapshot = Snapshot()
    for calls, ends in ((3, True), (2, True), (3, True), (2, False)):
        # The other lines keep the repeated one from being taken for a stack of layers.
        saved = [snapshot.alloc(700, forward_at(line)) for line in range(10, 16)]
        saved += [snapshot.alloc(1000, forward_at(7)) for _ in range(calls)]
        if ends:
            snapshot.free(snapshot.alloc(500, []), [])
            for address in saved:
                snapshot.free(address, [])
    memory = tables_of(snapshot.analyze(tmp_path)).memory
    made = memory.table.filter(size=1000).select("born", "micro_step")
    context = made.filter(micro_step=0).select("born", module=pl.Series(["A_0", "B_0", "C_0"]))
    found = made.join(find_block_modules(memory, context).table, on="born", how="left", maintain_order="left")
    assert found["module"].to_list() == ["A_0", "B_0", "C_0", None, None, "A_0", "B_0", "C_0", "A_0", "B_0"]

"""Threads and the compiler. Each job has its own process, since a mistake here is a crash or a lasting change."""

from tests.record.jobs import DEFAULT_STEPS, record, traced_steps, training


def test_steps_on_short_lived_threads_are_traced(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        for steps in (1, 2, 2, 2):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(train, steps).result()
        print("done")
    """
    status, output, errors = record(tmp_path, training(script))
    assert (status, output) == (0, "done\n"), errors
    assert traced_steps(tmp_path) > 0


def test_steps_that_change_thread_each_time_end_well_and_the_message_says_so(tmp_path):
    script = """
        import asyncio
        from concurrent.futures import ThreadPoolExecutor
        async def main(pools):
            for pool in pools * 6:
                await asyncio.get_running_loop().run_in_executor(pool, train, 1)
        asyncio.run(main([ThreadPoolExecutor(1), ThreadPoolExecutor(1)]))
        print("done")
    """
    status, output, errors = record(tmp_path, training(script))
    assert (status, output) == (0, "done\n"), errors
    assert "two steps in a row on one thread" in errors


def test_a_job_that_exits_while_a_daemon_thread_is_traced_keeps_its_status(tmp_path):
    script = """
        import sys, threading
        trained = threading.Event()
        def work():
            train(2)
            trained.set()
            threading.Event().wait()
        threading.Thread(target=work, daemon=True).start()
        trained.wait()
        sys.exit(6)
    """
    assert record(tmp_path, training(script))[0] == 6


def test_a_profiler_on_another_thread_gets_its_own_events(tmp_path):
    script = """
        import threading
        def measure():
            with torch.profiler.profile() as own:
                model(torch.ones(256))
            print(sum(event.name == "aten::linear" for event in own.events()))
        train(2)
        thread = threading.Thread(target=measure)
        thread.start()
        thread.join()
        train(4)
    """
    status, output, errors = record(tmp_path, training(script))
    assert (status, output) == (0, "2\n"), errors


def test_a_compiled_optimizer_is_counted_and_the_model_is_compiled_once(tmp_path):
    script = """
        graphs = []
        def count(graph, _):
            graphs.append(graph)
            return graph
        model = torch.compile(model, backend=count, fullgraph=True)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        train(6)
        print(len(graphs))
    """
    status, output, errors = record(tmp_path, training(script))
    assert (status, output) == (0, "1\n"), errors
    assert traced_steps(tmp_path) == DEFAULT_STEPS

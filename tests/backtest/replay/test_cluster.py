"""--cluster against a real scheduler and real worker processes, on loopback."""

import json
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest
from command_line import BIDSHADE_COMMAND, run_json_command
from sample_logs import simulate_auctions

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    log_directory = tmp_path_factory.mktemp("logs")
    pq.write_table(simulate_auctions(20_000), log_directory / "log.parquet")
    return log_directory


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Yield a scheduler, and its two worker processes by name. The workers have a different working directory."""
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", scheduler_port=0, dashboard_address="127.0.0.1:0"
    ) as local_cluster:
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            local_cluster.scheduler_address,
            "--host",
            "127.0.0.1",
        ]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--name"]
        worker_directory = tmp_path_factory.mktemp("workers")
        workers = {
            name: subprocess.Popen([*command, name], cwd=worker_directory, stderr=subprocess.DEVNULL)
            for name in ("a", "b")
        }
        try:
            local_cluster.wait_for_workers(2, timeout=120)
            yield local_cluster.scheduler, workers
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()


@pytest.mark.parametrize(
    "arguments",
    [
        "replay log.parquet --policy landscape --policy ts --seeds 2 --report out.html",
        "tune log.parquet --grid optimism=0,1 --seeds 2",
        "exchanges log.parquet --policy auto --alpha 0.1 --rounds 2000 --runs 2 --auction adx1=second-price",
    ],
)
def test_results_equal_a_local_run(log_directory, cluster, arguments):
    scheduler, _ = cluster
    initial_task_count = scheduler.n_tasks
    distributed_result = run_json_command(*arguments.split(), "--cluster", scheduler.address, cwd=log_directory)
    assert distributed_result == run_json_command(*arguments.split(), cwd=log_directory)
    assert scheduler.n_tasks > initial_task_count


def test_result_is_unchanged_when_a_worker_is_killed_during_the_run(log_directory, cluster):
    scheduler, workers = cluster
    arguments = ["tune", "log.parquet", "--grid", "optimism=0,0.5,1,2", "--seeds", "15"]
    (worker_state,) = (worker for worker in scheduler.workers.values() if worker.name == "a")
    initial_task_count = scheduler.n_tasks
    command = [*BIDSHADE_COMMAND, *arguments, "--json", "--cluster", scheduler.address]
    with subprocess.Popen(command, cwd=log_directory, stdout=subprocess.PIPE) as process:
        # Wait until the worker holds a finished result and is processing another task.
        while not (scheduler.n_tasks > initial_task_count and worker_state.has_what and worker_state.processing):
            assert process.poll() is None, "the run ended before the worker was killed"
            time.sleep(0.002)
        workers["a"].kill()
        stdout, _ = process.communicate(timeout=300)
    assert process.returncode == 0 and len(scheduler.workers) == 1
    assert json.loads(stdout) == run_json_command(*arguments, cwd=log_directory)

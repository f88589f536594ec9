"""Training on Ray actors, and the command under signals."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from raysharded import ShardedModel
from tests import support
from tests.support import greedy, oracle_greedy
from tests.training import reference
from tests.training.reference import random_rows, with_adapter, write_rows

pytest.importorskip("ray")

ROWS = random_rows(12, longest=250)


def test_three_actors_give_pefts_losses_while_they_generate_and_die(tiny, oracle, tmp_path):
    run, start = {"steps": 20, "batch_size": 4, "lr": 3e-3}, tmp_path / "start"
    support.save_adapter(tiny, start, target_modules="all-linear")
    losses, _ = reference.train(with_adapter(tiny, start, trainable=True), ROWS, **run)
    options = {"quantize": "none", "dtype": "float32", "stages": 3}
    with ShardedModel.load(tiny, **options) as model, ThreadPoolExecutor() as threads:
        training = threads.submit(
            model.finetune, ROWS, tmp_path / "a", adapter=start, name="a", **run
        )
        answers = []
        while not training.done():
            answers += [output.token_ids for output in model.generate([[5, 6, 7]], greedy(8))]
        assert training.result().losses == pytest.approx(losses, abs=1e-4)
        assert answers == [oracle_greedy(oracle, [5, 6, 7], 8)] * len(answers)
        support.assert_matches(model, with_adapter(tiny, tmp_path / "a"), adapter="a")

        killed = []

        def kill_once(_):
            if not killed and (tmp_path / "b/checkpoint-2").exists():
                killed.append(model.stages[1].pid)
                os.kill(killed[0], signal.SIGKILL)

        run |= {"steps": 6, "adapter": start}
        whole = model.finetune(ROWS, tmp_path / "whole", **run)
        broken = model.finetune(ROWS, tmp_path / "b", save_steps=2, on_step=kill_once, **run)
        assert broken.losses == pytest.approx(whole.losses, abs=1e-5)
        assert killed[0] != model.stages[1].pid
        support.assert_matches(model, with_adapter(tiny, tmp_path / "a"), adapter="a")


def test_the_command_survives_sigkill_and_ctrl_c(tiny, tmp_path):
    run = {"steps": 40, "batch_size": 2, "lr": 1e-2, "lora_dropout": 0.1}
    data, output = write_rows(tmp_path / "data.jsonl", ROWS), tmp_path / "out"
    flags = [f"--{name}={value}" for name, value in run.items()]
    line = [
        *support.COMMAND,
        "finetune",
        f"--model={tiny}",
        "--quantize=none",
        "--dtype=float32",
        *flags,
    ]
    line += [f"--dataset={data}", f"--output={output}", "--resume"]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}

    def signal_when(condition, number, *more):
        with subprocess.Popen(
            [*line, *more], env=inherited, stderr=subprocess.PIPE, text=True, start_new_session=True
        ) as process:
            support.wait_until(lambda: condition() or process.poll() is not None, 200)
            os.killpg(process.pid, number)
            return process.wait(60), process.stderr.read() if number == signal.SIGINT else ""

    def steps():
        return (output / "log.jsonl").read_text().count("\n")

    assert signal_when((output / "checkpoint-3").exists, signal.SIGKILL, "--save-steps=1")[0] == -9
    killed = steps()
    code, err = signal_when(
        lambda: steps() > killed + 1, signal.SIGINT, "--save-steps=0", "--stages=2"
    )
    assert (code, f"checkpoint-{steps()} is intact" in err, "Traceback" in err) == (
        130,
        True,
        False,
    ), err
    with support.load_in_process(tiny) as model:
        expected = model.finetune(ROWS, tmp_path / "unbroken", **run).losses
        assert model.finetune(data, output, resume=True).losses == pytest.approx(expected, abs=1e-4)

import pytest

from helpers import ROOT, check_length_limit, run_python, run_script


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_workers_see_the_step_move(method, tmp_path):
    code = f"""
    import torch, stepsignal as ss

    class Steps(torch.utils.data.Dataset):
        def __init__(self, progress): self.progress = progress
        def __len__(self): return 1
        def __getitem__(self, index): return self.progress.step

    if __name__ == "__main__":
        progress = ss.LiveProgress()
        loader = torch.utils.data.DataLoader(
            Steps(progress), num_workers=1, persistent_workers=True,
            multiprocessing_context={method!r},
        )
        with ss.Tracker([progress]) as tracker:
            for _ in tracker.epochs(3):
                for seen in tracker.steps(loader):
                    print(int(seen))
                    tracker.record()
    """
    result = run_python(code, tmp_path)
    assert (result.stdout.split(), result.stderr) == (["0", "1", "2"], "")


def test_the_length_limit_grows_across_a_restart(tmp_path):
    result = run_script(ROOT / "examples" / "curriculum_torch.py", tmp_path)
    assert result.returncode == 0, result.stderr
    check_length_limit(tmp_path / "runs" / "curriculum-torch.jsonl")

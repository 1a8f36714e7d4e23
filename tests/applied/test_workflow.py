"""What the example workflow lets run, and which comment it writes to."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

WORKFLOW = yaml.safe_load((Path(__file__).parents[2] / "examples/gate-pull-request.yml").read_text())
MARK, BOT = "<!-- tracekit: Gate -->", "github-actions[bot]"
# This stands in for GitHub's client. It filters the comments as that does, and prints any other request.
CLIENT = 'gh() { if [ "$4" = --jq ]; then jq -r "$5" comments.json; else echo "$4 $5"; fi; }'


def test_a_fork_cannot_edit_the_guard_that_keeps_it_off_the_runner():
    assert WORKFLOW[True] == "pull_request_target"  # YAML reads the key "on" as true.
    assert WORKFLOW["jobs"]["compare"]["if"] == "github.event.pull_request.head.repo.full_name == github.repository"
    assert (WORKFLOW["permissions"], WORKFLOW["jobs"]["compare"].get("permissions")) == ({"contents": "read"}, None)


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
@pytest.mark.parametrize(
    ("comments", "request_made"),
    [
        ([], "POST issues/7/comments"),
        ([(BOT, "Coverage is 90%"), ("someone", f"{MARK}\nquoted")], "POST issues/7/comments"),
        ([(BOT, "Lint passed"), (BOT, f"{MARK}\nold"), (BOT, "Coverage is 90%")], "PATCH issues/comments/1"),
    ],
)
def test_it_replaces_only_its_own_comment(tmp_path, comments, request_made):
    listed = [{"id": index, "user": {"login": login}, "body": body} for index, (login, body) in enumerate(comments)]
    (tmp_path / "comments.json").write_text(json.dumps(listed))
    (tmp_path / "comment.md").write_text("new\n")
    script = f"{CLIENT}\n{WORKFLOW['jobs']['comment']['steps'][-1]['run']}"
    environment = os.environ | {"ISSUES": "issues", "NUMBER": "7", "MARK": MARK}
    done = subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout.strip(), (tmp_path / "body.md").read_text()) == (request_made, f"{MARK}\nnew\n")


def test_the_baseline_is_saved_before_the_pull_requests_code_runs():
    names = [step.get("name") or step["uses"] for step in WORKFLOW["jobs"]["compare"]["steps"]]
    assert (
        names.index("Record the base") < names.index("actions/cache/save@v4") < names.index("Record the pull request")
    )


@pytest.mark.parametrize("status", [0, 3])
def test_a_base_that_fails_is_compared_and_not_kept(tmp_path, status):
    steps = {step.get("name") or step["uses"]: step for step in WORKFLOW["jobs"]["compare"]["steps"]}
    stand_in = f'tracekit() {{ if [ "$1" = record ]; then return {status}; else echo analysis; fi; }}'
    environment = os.environ | {"RUNNER_TEMP": str(tmp_path), "GITHUB_OUTPUT": str(tmp_path / "output")}
    subprocess.run(["bash", "-e", "-c", f"{stand_in}\n{steps['Record the base']['run']}"], env=environment, check=True)
    assert (tmp_path / "base.json").read_text() == "analysis\n"
    assert (tmp_path / "output").read_text() == f"status={status}\n"
    assert steps["actions/cache/save@v4"]["if"] == "steps.recorded.outputs.status == '0'"

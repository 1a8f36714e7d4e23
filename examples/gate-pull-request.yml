# Records a pull request, posts its diff from the base as a comment, and fails on a gate.
# The base is recorded once, and only the JSON of its analysis is kept.
# Copy this file to .github/workflows/, and set the three variables and the runner's labels.
#
# A fork can bring workflows of its own, and no line here can stop those. Keep them off the runner in GitHub's settings:
# put it in a runner group that only this workflow on the default branch may use, or let forks run no workflows.
name: Memory and step time

# This event runs the repository's own copy of this file. Under pull_request, a fork would run its copy, without the `if`.
on: pull_request_target

env:
  TRAIN: python train.py --max-steps 12
  # Put tracekit's git URL and a tag or a commit here.
  TRACEKIT: torch-tracekit[record] @ git+https://example.invalid/tracekit.git@TAG
  GATES: peak=5% step-time=10% out-of-memory

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  compare:
    # A fork's code must not run on your own machine.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    outputs:
      status: ${{ steps.diff.outputs.status }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          path: candidate
          fetch-depth: 0
          persist-credentials: false
      - name: Find the commit that the pull request starts from
        id: base
        working-directory: candidate
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          commit=$(git merge-base "$BASE" HEAD)
          echo "commit=$commit" >> "$GITHUB_OUTPUT"
          # Step times from different machines are not comparable, so each runner has baselines of its own.
          setup=$(printf '%s\n' "$RUNNER_NAME" "$TRAIN" "$TRACEKIT" | sha256sum | cut -c 1-16)
          echo "key=tracekit-$commit-$setup" >> "$GITHUB_OUTPUT"
      - uses: actions/cache/restore@v4
        id: stored
        with:
          key: ${{ steps.base.outputs.key }}
          path: ${{ runner.temp }}/base.json
      - uses: actions/checkout@v4
        if: steps.stored.outputs.cache-hit != 'true'
        with:
          ref: ${{ steps.base.outputs.commit }}
          path: base
          persist-credentials: false
      - name: Install
        run: python -m pip install "$TRACEKIT"
      - name: Record the base
        id: recorded
        if: steps.stored.outputs.cache-hit != 'true'
        working-directory: base
        # A base that fails must not block the pull request that mends it. It is not kept, since that may be chance.
        run: |
          status=0
          tracekit record -o "$RUNNER_TEMP/base" -- bash -c "$TRAIN" || status=$?
          tracekit analyze "$RUNNER_TEMP/base" --json > "$RUNNER_TEMP/base.json" || status=$?
          echo "status=$status" >> "$GITHUB_OUTPUT"
      # The baseline is saved before any of the pull request's code runs.
      - uses: actions/cache/save@v4
        if: steps.recorded.outputs.status == '0'
        with:
          key: ${{ steps.base.outputs.key }}
          path: ${{ runner.temp }}/base.json
      - name: Record the pull request
        working-directory: candidate
        run: tracekit record -o "$RUNNER_TEMP/candidate" -- bash -c "$TRAIN"
      - name: Compare
        id: diff
        if: ${{ !cancelled() }} # A job that failed has the most to explain.
        run: |
          cd "$RUNNER_TEMP"
          mkdir -p report
          read -ra gates <<< "$GATES"
          status=0
          tracekit diff base.json candidate --markdown --html report/diff.html "${gates[@]/#/--fail-on=}" \
            > report/comment.md 2> errors.txt || status=$?
          cat errors.txt
          if [ ! -s report/comment.md ]; then
            { printf '### The gate could not be judged\n\n'; sed 's/^/    /' errors.txt; } > report/comment.md
          fi
          cat report/comment.md >> "$GITHUB_STEP_SUMMARY"
          echo "status=$status" >> "$GITHUB_OUTPUT"
          exit "$status"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: tracekit-report
          path: ${{ runner.temp }}/report

  # This job alone may write, and it runs none of the pull request's code.
  comment:
    needs: compare
    if: ${{ !cancelled() && needs.compare.outputs.status != '' }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: tracekit-report
      - name: Post the diff
        env:
          GH_TOKEN: ${{ github.token }}
          ISSUES: repos/${{ github.repository }}/issues
          NUMBER: ${{ github.event.pull_request.number }}
          # Every workflow comments as the same bot, so this one knows its own comment by the first line.
          MARK: "<!-- tracekit: ${{ github.workflow }} -->"
        run: |
          { echo "$MARK"; cat comment.md; } > body.md
          own='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK))) | .id'
          ids=$(gh api --paginate "$ISSUES/$NUMBER/comments" --jq "$own")
          if [ -n "$ids" ]; then
            gh api --silent --method PATCH "$ISSUES/comments/${ids##*$'\n'}" --field body=@body.md
          else
            gh api --silent --method POST "$ISSUES/$NUMBER/comments" --field body=@body.md
          fi

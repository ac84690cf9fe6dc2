# A job whose later steps find a stack in TVM_TRACKER_HOST, TVM_TRACKER_PORT and TVM_TRACKER_KEY.
# For a single step, `rpcstack run -- pytest` is enough.
name: test
on: push
jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Wherever you keep the wheel that `make wheel` built.
      - run: pip install 'apache-tvm>=0.25,<0.28' pytest wheels/rpcstack-*.whl
      - run: rpcstack up --detach --name "$GITHUB_JOB" --log-file rpcstack.log >> "$GITHUB_ENV"
      - run: pytest
      - if: always()
        run: |
          rpcstack down --name "$GITHUB_JOB"
          cat rpcstack.log

  # Runs cross-compiled tests on a free board of a shared rack. The runner must reach its tracker.
  test-on-board:
    runs-on: self-hosted
    env:
      TVM_TRACKER_HOST: rack.example.com
      TVM_TRACKER_PORT: 9190
    steps:
      - uses: actions/checkout@v4
      - run: make CC=aarch64-linux-gnu-gcc build/tests
      - run: rpcstack exec --key pi4 --run-timeout 600 --send build/tests --fetch results.xml -- ./tests/run
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          path: results.xml

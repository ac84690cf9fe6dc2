# The name keeps jobs apart where they share a machine, as with the shell executor.
test:
  image: python:3.12-bookworm
  before_script:
    # Wherever you keep the wheel that `make wheel` built.
    - pip install 'apache-tvm>=0.25,<0.28' pytest wheels/rpcstack-*.whl
    - rpcstack up --detach --name "$CI_JOB_ID" --log-file rpcstack.log > rpcstack.env
    - set -a && . ./rpcstack.env && set +a
  script:
    - pytest
  after_script:
    - rpcstack down --name "$CI_JOB_ID"
  artifacts:
    when: on_failure
    paths: [rpcstack.log]

# Runs cross-compiled tests on a free board of a shared rack. The runner must reach its tracker.
test-on-board:
  tags: [rack]
  variables:
    TVM_TRACKER_HOST: rack.example.com
    TVM_TRACKER_PORT: "9190"
  script:
    - make CC=aarch64-linux-gnu-gcc build/tests
    - rpcstack exec --key pi4 --run-timeout 600 --send build/tests --fetch results.xml -- ./tests/run
  artifacts:
    when: always
    reports:
      junit: results.xml

# cellsched submit examples/jobs.yaml --wait
name: clock
kind: service
command: while date; do sleep 1; done
resources: {cpu: 100m, memory: 32Mi}
---
name: squares
count: 20
command: echo $((CELLSCHED_TASK_INDEX * CELLSCHED_TASK_INDEX))
resources: {cpu: 250m, memory: 64Mi}
retries: 2
timeout: 1m

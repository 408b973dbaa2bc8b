# Two machines of twenty fail every task. How many retries does a job need to succeed beside them?
cell:
  groups:
    - {count: 18}
    - {count: 2, task_failure_probability: 1, time_to_failure: 2s}
workloads:
  batch: {interarrival: 10s, tasks: 8, duration: 60s, task_failure_probability: 0.01}
schedulers:
  batch: {}
duration: 1h
seeds: 5
sweep:
  policy: [random-fit, batch]
  workloads.batch.retries: [0, 1, 3]

# Three steps that run every night. To run them now as well:
#     cellsched submit examples/nightly.yaml --now --wait
# If tasks of `square` fail, `total` does not run. Mend the cause, and rerun only those:
#     cellsched retry square
# To end the schedule: cellsched stop --label pipeline=nightly
#
# The steps share ~/nightly, so on several machines that must be a shared file system.
name: prepare
cron: "30 2 * * *"
timezone: Europe/Berlin
labels: {pipeline: nightly}
command: mkdir -p ~/nightly && cd ~/nightly && seq 1000 > numbers
---
name: square
after: prepare
count: 1000
max_running: 50
resources: {cpu: 100m, memory: 32Mi}
labels: {pipeline: nightly}
command: |
  cd ~/nightly
  n=$(sed -n "$((CELLSCHED_TASK_INDEX + 1))p" numbers)
  echo $((n * n)) > square.$CELLSCHED_TASK_INDEX
---
name: total
after: square
labels: {pipeline: nightly}
command: cat ~/nightly/square.* | awk '{ sum += $1 } END { print sum }'

# A server and its log shipper, side by side in room that outlasts their restarts.
- name: site
  kind: alloc
  resources: {cpu: 0.5, memory: 192Mi}

- name: site-server
  kind: service
  within: site
  command: python3 -m http.server --bind $CELLSCHED_ADDRESS $PORT_HTTP 2>> /tmp/site-$CELLSCHED_TASK_INDEX.log
  ports: [http]
  resources: {cpu: 0.4, memory: 128Mi}

- name: site-shipper
  kind: service
  within: site
  command: tail -F /tmp/site-$CELLSCHED_TASK_INDEX.log
  resources: {cpu: 0.1, memory: 32Mi}

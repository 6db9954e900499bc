self-hosted-runner:
  labels: [h200x2]

"""A model in a worker process: `child` is the parent's side, `worker` the other, `segment` lies between."""

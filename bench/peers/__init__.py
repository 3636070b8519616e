"""Programs that run in processes of their own: the peers and the model. Each takes a port."""

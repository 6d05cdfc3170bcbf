"""`adapter-server compare` and `rollout`: whether a version is better, and releasing it if so."""

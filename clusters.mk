# The manual's recipe on a real Slurm, and runs on real FUSE mounts. Both need root, and these Debian packages:
# iproute2 slurmctld slurmd slurm-client rclone s3fs bindfs fuse3

# They get a network and mounts of their own. Slurm can't look its host up without the second address.
ISOLATED := RELIGHT_CLUSTERS=1 unshare --net --mount \
	sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$$@"' isolated

.PHONY: test-slurm test-mounts

test-slurm: .venv/.test
	$(ISOLATED) $(PYTHON) -m pytest tests/clusters/test_slurm.py

test-mounts: .venv/.test servers
	$(ISOLATED) $(PYTHON) -m pytest tests/clusters/test_mounts.py

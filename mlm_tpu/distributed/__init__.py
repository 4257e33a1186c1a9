"""Devices and hosts: the cluster, the mesh, the sharding rules and preemption."""

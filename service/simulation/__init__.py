"""A simulated workflow engine and cluster, driving a scheduler in or out of process."""

"""The waiting line: the tasks that engines have offered to `/dispatch`, grouped by their needs."""

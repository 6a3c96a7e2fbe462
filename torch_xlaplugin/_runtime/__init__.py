"""The PJRT client, the processes of a job, and where arrays lie."""

"""The PJRT client, the processes of a job, and the placement of arrays on devices."""

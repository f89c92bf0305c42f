apiVersion: v2
name: nexjob
description: The triggers, workers and dashboard of one NexJob app.
version: 0.2.0

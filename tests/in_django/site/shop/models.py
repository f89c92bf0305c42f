from datetime import time

from django.db import models
from django.utils import timezone


class Account(models.Model):
    name = models.CharField(max_length=50, unique=True)
    cents = models.IntegerField(default=0)
    extra = models.JSONField(default=dict)
    opened = models.DateTimeField(default=timezone.now)
    wakes = models.TimeField(default=time(7, 30))
    picture = models.BinaryField(default=b"\x00\xff'")
    visits = models.PositiveIntegerField(default=0)


class Entry(models.Model):
    """Nothing in it is unique, so a job that commits twice shows."""

    text = models.TextField()
    account = models.ForeignKey(Account, models.CASCADE, null=True)

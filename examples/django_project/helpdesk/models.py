from django.db import models


class Ticket(models.Model):
    customer = models.TextField()
    question = models.TextField()
    answer = models.TextField(default="")

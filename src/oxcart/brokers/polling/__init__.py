"""What a worker does with a queue's messages. One message goes through these files in order:

    poller.py   receives it, when the runners have room
    claims.py   claims its job in the store, unless the job is running, not due, or over
    jobs.py     hands the job to a runner, and its outcome to the worker's next exchange
    client.py   acknowledges it once that outcome is recorded, or releases it for a retry

The broker owns delivery, and the job's row in the store decides whether a delivery runs. A claimed
row is `running` under its worker's lease like any other, so progress, steps, cancels and recovery
need nothing new. Only no exchange ever claims it: the next delivery does.
"""

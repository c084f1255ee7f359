from pathlib import Path

from oxcart import Limit, Retry

BASE_DIR = Path(__file__).parent.parent
INSTALLED_APPS = ["oxcart.django", "orders", "mail"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "site.db"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TASKS = {
    "default": {
        "BACKEND": "oxcart.django.Backend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {
            "lifespan": "mysite.runtime.lifespan",
            "propagate": ["mysite.runtime.tenant"],
            "tasks": {
                "orders.tasks.charge": {
                    "retry": Retry(3, delay=0.01),
                    "limit": Limit(concurrency=1, key="customer"),
                },
                "orders.tasks.end": {"retry": Retry(2, delay=0.01, on=ConnectionError)},
                "mail.tasks.interrupted": {"max_recoveries": 0},
                "mail.tasks.hang": {"timeout": 0.05},
            },
        },
    },
}

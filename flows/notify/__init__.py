"""Tells `notify.urls` how a run ended. Nothing here imports Prefect."""

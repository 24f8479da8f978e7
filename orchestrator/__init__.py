"""Study orchestration: planning, execution on Ray, storage, MLflow sync and tables."""

DEFAULT_STORE = "detsweep-store"

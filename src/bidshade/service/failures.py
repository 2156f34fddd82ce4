"""The components of this process that are currently failing."""

# Each value is the `kind` of a problem in /healthz.
STORAGE_COMPONENT = "storage"
SHARED_STORE_COMPONENT = "the shared store"
STORE_HISTORY_COMPONENT = "the store's history"
BID_LOG_COMPONENT = "the bid log"
LEARNING_COMPONENT = "learning"
SETTINGS_COMPONENT = "the settings"
MODEL_FILE_COMPONENT = "the model file"


class ComponentFailures:
    """`causes` maps each failing component to its latest error message."""

    def __init__(self) -> None:
        self.causes: dict[str, str] = {}

    def set_error(self, component: str, error: Exception | None) -> None:
        """Record the component's error, or clear it if `error` is None."""
        if error:
            self.causes[component] = str(error)
        else:
            self.causes.pop(component, None)

"""The models that ship with Treadle. Each module loads only when a model of its kind is made."""

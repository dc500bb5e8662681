from stoker._transforms.plan.steps import step_identity

__all__ = ["step_identity"]

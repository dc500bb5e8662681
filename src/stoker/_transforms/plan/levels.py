from stoker._transforms.plan.input_spec import cast_floats

__all__ = ["cast_floats"]

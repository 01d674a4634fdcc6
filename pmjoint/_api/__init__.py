"""The classes and calls that users see. They hand over to the layers below."""

from docs.build_api_reference import OUTPUT_PATH, format_docstring, render_reference


def test_api_reference_matches_docstrings():
    is_current = OUTPUT_PATH.read_text("utf-8") == render_reference()
    assert is_current, "Run: python docs/build_api_reference.py"


def test_docstring_sections_become_markdown():
    def scale(values):
        """Scale the values.

        Args:
            values: Shape [batch],
                in plant units.

        Returns:
            The scaled values.
        """

    assert format_docstring(scale) == (
        "Scale the values.\n\n**Args**\n\n- `values`: Shape [batch], in plant units.\n\n"
        "**Returns:** The scaled values."
    )

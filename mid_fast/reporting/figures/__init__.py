"""The figures that papers in this field print. `catalogue` lists them; the report shows the same ones."""

"""The paper's figures for any run. They are drawn without pyplot, so no display is needed."""

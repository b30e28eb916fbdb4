"""Stop rules. A new one is a file here and a line in this table."""

from specstop.rules.auto import Auto
from specstop.rules.loss import Loss
from specstop.rules.peak import Peak
from specstop.rules.rule import Rule
from specstop.rules.window import Window

RULES: dict[str, Rule] = {rule.name: rule for rule in (Window(), Peak(), Auto(), Loss())}
EVIDENCE = {Window.name: "Spectrum", Loss.name: "Training loss"}  # shown beside every verdict

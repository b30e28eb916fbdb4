"""How each rule and baseline would have done on a past run."""

"""Whether adaptation has ruined the model, judged with no labels."""

"""`--state`: one model that learns from what is new each night, under one ε."""

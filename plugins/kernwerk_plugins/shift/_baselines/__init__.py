"""The methods that HSIC must beat."""

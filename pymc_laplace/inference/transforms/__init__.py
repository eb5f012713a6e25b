"""Changes of variables under which a posterior is close to a standard normal."""

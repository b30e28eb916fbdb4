"""Matrix names such as en.0.s.a.v, and which tensor a request means."""

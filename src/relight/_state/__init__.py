"""From live objects to trees and back: capture, restore planning, the report, and an adapter for each kind."""

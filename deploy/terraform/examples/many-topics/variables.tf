variable "project_id" {
  description = "An existing project with billing."
  type        = string
}

variable "region" {
  description = "Where the service runs."
  type        = string
}

variable "image" {
  description = "The pushweir image."
  type        = string
}

variable "api_url" {
  description = "The base URL of an HTTP API that takes POSTs at /orders, /analytics and /rejects."
  type        = string
}

variable "collector_image" {
  description = "An OpenTelemetry Collector image, to run as a sidecar."
  type        = string
  default     = null
}

variable "notification_channels" {
  description = "Where alerts go: projects/PROJECT/notificationChannels/ID."
  type        = list(string)
  default     = []
}

variable "force_destroy" {
  description = "Apply with true before `destroy`, which then deletes the topics and all messages."
  type        = bool
  default     = false
}

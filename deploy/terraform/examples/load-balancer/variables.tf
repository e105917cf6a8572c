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

variable "domain" {
  description = "The load balancer's host name. Point its A record at the output `address`."
  type        = string
}

variable "paused" {
  description = "Holds messages in the subscription. Set it to false once the certificate is active."
  type        = bool
  default     = true
}

variable "sink_url" {
  description = "Where records are POSTed. Default: they go to Cloud Logging through standard output."
  type        = string
  default     = null
}

variable "force_destroy" {
  description = "Apply with true before `destroy`, which then deletes the topics and all messages."
  type        = bool
  default     = false
}
